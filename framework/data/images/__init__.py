"""The images of rows: where they are, what their pixels are, and which tokens stand for them."""
