"""Files as releases wrote them. They are never changed: a new format version adds a folder."""
