"""The tables of the dc-GAN paper, with rows for baselines that do no demorphing."""
