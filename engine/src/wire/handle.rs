//! The 128 bytes that NCCL carries from a listener to its one caller.

use super::handshake::ListenAddress;
use super::preface;
use super::transport_name::TransportName;
use crate::ids::Token;
use weft_core::Result;
use weft_core::transport::Handle;
use weft_core::wire::{Reader, Writer};

/// What a handle says.
#[derive(Debug, PartialEq)]
pub struct HandleInfo {
    pub token: Token,
    /// The chosen device's address, then as many others as fit.
    pub addresses: Vec<ListenAddress>,
}

impl HandleInfo {
    pub fn encode(&self) -> Handle {
        let (mut handle, transport) = ([0; _], self.addresses[0].transport);
        let mut writer = Writer::new(&mut handle);
        preface::write(&mut writer);
        writer.put(transport.0).put(self.token);
        ListenAddress::write_those_that_fit(&self.addresses, transport, &mut writer);
        handle
    }

    pub fn has_room_for(addresses: &[ListenAddress]) -> bool {
        let info = Self { token: Token::NONE, addresses: addresses.into() };
        Self::decode(&info.encode()).is_ok_and(|decoded| decoded == info)
    }

    pub fn decode(handle: &Handle) -> Result<Self> {
        let mut reader = Reader::new(handle);
        preface::check(&mut reader)?;
        let (transport, token) = (TransportName(reader.get()?), reader.get()?);
        Ok(Self { token, addresses: ListenAddress::read_list(transport, &mut reader)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use weft_core::fabric::Address;

    fn address(transport: &str, len: usize) -> ListenAddress {
        let (address, transport) =
            (Address::new(&vec![7; len]).unwrap(), TransportName::new(transport));
        ListenAddress { address, transport, near: true, plane: None }
    }

    fn info(address_len: usize, addresses: usize) -> HandleInfo {
        let addresses = vec![address("a-rather-long-name", address_len); addresses];
        HandleInfo { token: Token::NONE, addresses }
    }

    #[test]
    fn a_short_address_of_the_fallback_fits_where_a_long_one_does_not() {
        let [verbs, tcp] = [address("verbs", 56), address("tcp", 6)];
        let addresses = vec![verbs.clone(), tcp.clone(), verbs.clone(), tcp.clone()];
        let handle = HandleInfo { token: Token::NONE, addresses }.encode();
        assert_eq!(HandleInfo::decode(&handle).unwrap().addresses, [verbs, tcp.clone(), tcp]);
    }

    #[test]
    fn keeps_the_addresses_that_fit() {
        for (address_len, kept) in [(Address::MAX_LEN, 1), (27, 3), (1, 8)] {
            let handle = info(address_len, 8).encode();
            let decoded = HandleInfo::decode(&handle).unwrap();
            assert_eq!(decoded, info(address_len, kept));
        }
    }

    #[test]
    fn a_plane_fits_beside_the_longest_address() {
        let mut info = info(Address::MAX_LEN, 1);
        (info.addresses[0].near, info.addresses[0].plane) = (false, Some(300));
        assert_eq!(HandleInfo::decode(&info.encode()).unwrap(), info);
    }

    #[test]
    fn an_address_that_is_too_long_is_the_peers_fault() {
        let mut handle = info(Address::MAX_LEN, 1).encode();
        let len_at = handle.iter().position(|&byte| usize::from(byte) == Address::MAX_LEN).unwrap();
        handle[len_at] += 1;
        let error = HandleInfo::decode(&handle).unwrap_err();
        assert_eq!(error.kind(), weft_core::ErrorKind::Remote, "{error}");
    }

    #[test]
    fn a_mismatch_names_both_sides() {
        let mut handle = info(4, 1).encode();
        let refusal = |handle| HandleInfo::decode(&handle).unwrap_err().to_string();
        handle[4] = 9;
        assert!(refusal(handle).contains("wire version 9 and this host version 3"));
        assert!(refusal([2; 128]).contains("does not use this plugin"));
    }
}
