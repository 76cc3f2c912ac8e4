"""From what runs used and were denied to the smallest profile that lets them do it."""
