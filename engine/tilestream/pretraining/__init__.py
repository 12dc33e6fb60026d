"""`pretrain`: conditional MoCo straight from slides."""
