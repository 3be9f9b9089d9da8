"""Reading tables: their files, their labels and their ids. `guard.rows` reads their features."""
