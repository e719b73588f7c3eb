"""Running a user's code so that it reads their files, but changes only copies of them."""
