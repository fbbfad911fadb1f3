"""What a run has to do, decided from listings and records before anything is written."""
