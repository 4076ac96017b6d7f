"""Facts in, plan out: the roll call and the links. No torch."""
