"""What several integrations have in common."""
