"""Trainers and process groups that lose ranks. One process runs this, and forks every job."""

from ranks import main

if __name__ == "__main__":
    main(globals())
