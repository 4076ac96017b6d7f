"""The preloader, the store and the entry point. The agent executes these, never imports them."""
