//! An entry point for `fuzz/`. It panics if a parser misbehaves.

use crate::wire::{Location, Offer};
use weft_core::fabric::Address;

/// Reads `bytes` as an address and as an offer.
pub fn handshake(bytes: &[u8]) {
    if let Ok(address) = Address::new(bytes)
        && let Ok(location) = Location::decode(&address)
    {
        assert!(!location.sides.is_empty() && !location.gid.to_string().is_empty());
        assert_eq!(location.encode().unwrap(), address);
    }
    if let Ok(offer) = Offer::decode(bytes) {
        assert!(!offer.endpoint.to_string().is_empty());
        assert_eq!(Offer::decode(&offer.encode()).unwrap(), offer);
    }
}
