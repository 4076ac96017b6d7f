"""Start agents where no scheduler does: inside a container, or on other hosts over ssh."""
