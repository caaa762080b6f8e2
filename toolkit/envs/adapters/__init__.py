"""Each kind of env that users bring, made to look like Gymnasium's."""
