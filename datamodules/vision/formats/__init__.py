"""The formats that hold images. Each is an ``ImageSet``: numbered images with their names and labels."""
