"""The methods: one file each, over one driver."""
