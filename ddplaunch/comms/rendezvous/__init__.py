"""This package finds the lead, meets the other members, and keeps a link to them."""
