"""Where versions came from and what photos reached; checking, erasing and freeing storage."""
