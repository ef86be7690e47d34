"""Which calls can ever end, given what each is queued behind. Proofs and predictions share it."""
