"""What users do with a compiler."""
