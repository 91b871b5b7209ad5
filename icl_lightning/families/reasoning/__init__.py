"""Ways to think longer: problems of many steps, on which loops, pauses, chains and latent steps can be compared."""
