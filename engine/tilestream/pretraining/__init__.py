"""The `pretrain` job, which trains conditional MoCo directly on slides."""
