//! An entry point for `fuzz/`. It panics if a parser misbehaves.

use crate::wire::{ListenerAddress, Offer};
use weft_core::fabric::Address;

/// Reads `bytes` as an address and as an offer.
pub fn handshake(bytes: &[u8]) {
    if let Ok(address) = Address::new(bytes)
        && let Ok(listener) = ListenerAddress::decode(&address)
    {
        assert!(!listener.oob.is_empty() && !listener.gid.to_string().is_empty());
        assert_eq!(listener.encode().unwrap(), address);
    }
    if let Ok(offer) = Offer::decode(bytes) {
        assert!(!offer.port_address.to_string().is_empty());
        assert_eq!(Offer::decode(&offer.encode()).unwrap(), offer);
    }
}
