//! What servers use, and which machines fit them. Nothing here does I/O.
