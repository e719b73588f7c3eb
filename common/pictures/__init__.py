"""All that is particular to pictures: reading, sampling and scoring them."""
