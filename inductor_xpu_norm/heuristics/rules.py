def has_few_rows(profile, rows, width):
    return rows < 2*profile.cores and width > 8192
