# A site says what a machine or a cluster offers. docs/sites.md has every key.
device: auto
