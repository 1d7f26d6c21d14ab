//! A converted Agones Fleet.
