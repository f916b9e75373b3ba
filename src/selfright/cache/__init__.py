"""Which sequence holds which page and state slot. Integers only: the memory is a back end's."""
