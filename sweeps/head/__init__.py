"""What `ray submit` runs on the cluster's head, in the study's folder."""
