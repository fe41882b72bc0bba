"""Files of pairs and their labels, and the page on which people give them."""
