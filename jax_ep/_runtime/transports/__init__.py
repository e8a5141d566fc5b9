"""The ways in which a rank reaches another rank's heap."""
