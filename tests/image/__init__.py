"""`make image-check`: builds the CPU image and uses it as `docker run` would. Not part of CI."""
