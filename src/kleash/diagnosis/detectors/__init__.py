"""What can be measured on the text of replies, with no model. Private."""
