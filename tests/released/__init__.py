"""Files as releases wrote them. They never change: a new version or kind adds a folder."""
