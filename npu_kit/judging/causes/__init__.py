"""Why a kernel fails."""
