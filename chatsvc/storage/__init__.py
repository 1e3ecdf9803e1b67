"""The stores, one for each subject. SQL holds the record; Redis only makes things faster, and may be lost."""
