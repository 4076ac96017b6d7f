"""Find the lead, meet the other members, and keep a link. Messages call this the roll call."""
