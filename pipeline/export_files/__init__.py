"""The files of an export that other commands read too: its manifest, its holdout and what it trained on."""
