//! A listener's addresses on the wire.
//!
//! The port comes first, then runs of addresses. A run starts with a byte that gives its family,
//! its kind and its length. Each address is a byte with a bit for each part in which it differs from
//! the previous one of its family, and then those parts. One host's addresses are much alike, so
//! most take two or three bytes of NCCL's small handle.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use weft_core::fabric::Address;
use weft_core::wire::Reader;
use weft_core::{Result, error};

const IS_IPV6: u8 = 0x80;
const IS_DETOUR: u8 = 0x40;
const RUN_LENGTH: u8 = 0x3f;

/// Where one device can be dialled.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    pub port: u16,
    /// Those that lead to the device, the best first. There is at least one.
    pub addresses: Vec<IpAddr>,
    /// Those of the host's other devices, for a caller that cannot reach this one.
    pub detours: Vec<IpAddr>,
}

/// The previous address of each family.
struct Previous {
    ipv4: [u8; 4],
    ipv6: [u8; 16],
}

impl Previous {
    fn new() -> Self {
        Self { ipv4: [0; _], ipv6: Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0).octets() }
    }

    /// The parts are those of the address as it is written.
    fn parts(&mut self, is_ipv6: bool) -> impl Iterator<Item = &mut [u8]> {
        if is_ipv6 { self.ipv6.chunks_mut(2) } else { self.ipv4.chunks_mut(1) }
    }

    fn write(&mut self, ip: IpAddr, bytes: &mut Vec<u8>) {
        let octets = match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let mask_at = bytes.len();
        bytes.push(0);
        for (index, old) in self.parts(ip.is_ipv6()).enumerate() {
            let new = &octets[index * old.len()..][..old.len()];
            if new != old {
                bytes[mask_at] |= 1 << index;
                bytes.extend_from_slice(new);
                old.copy_from_slice(new);
            }
        }
    }

    fn read(&mut self, is_ipv6: bool, reader: &mut Reader<'_>) -> Result<IpAddr> {
        let mask: u8 = reader.get()?;
        for (index, part) in self.parts(is_ipv6).enumerate() {
            if mask & (1 << index) != 0 {
                part.copy_from_slice(reader.take(part.len())?);
            }
        }
        Ok(if is_ipv6 { self.ipv6.into() } else { self.ipv4.into() })
    }
}

impl Offer {
    fn bytes(&self) -> Vec<u8> {
        let (mut bytes, mut previous) = (self.port.to_le_bytes().to_vec(), Previous::new());
        for (kind, list) in [(0, &self.addresses), (IS_DETOUR, &self.detours)] {
            let families = list.chunk_by(|left, right| left.is_ipv6() == right.is_ipv6());
            for run in families.flat_map(|family| family.chunks(RUN_LENGTH.into())) {
                let family = if run[0].is_ipv6() { IS_IPV6 } else { 0 };
                bytes.push(family | kind | run.len() as u8);
                run.iter().for_each(|&ip| previous.write(ip, &mut bytes));
            }
        }
        bytes
    }

    pub fn encoded_len(&self) -> usize {
        self.bytes().len()
    }

    pub fn encode(&self) -> Result<Address> {
        Address::new(&self.bytes())
    }

    pub fn decode(address: &Address) -> Result<Self> {
        let (mut reader, mut previous) = (Reader::new(address.bytes()), Previous::new());
        let mut offer = Self { port: reader.get()?, ..Self::default() };
        while !reader.rest().is_empty() {
            let run: u8 = reader.get()?;
            let list = if run & IS_DETOUR == 0 { &mut offer.addresses } else { &mut offer.detours };
            for _ in 0..run & RUN_LENGTH {
                list.push(previous.read(run & IS_IPV6 != 0, &mut reader)?);
            }
        }
        if offer.addresses.is_empty() {
            return Err(error!(Remote, "the peer listed no IP address"));
        }
        Ok(offer)
    }

    /// The address by which messages name the listener.
    pub fn first(&self) -> SocketAddr {
        SocketAddr::new(self.addresses[0], self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(addresses: &str, detours: &str) -> Offer {
        let list = |text: &str| text.split_whitespace().map(|ip| ip.parse().unwrap()).collect();
        Offer { port: 41_000, addresses: list(addresses), detours: list(detours) }
    }

    #[test]
    fn addresses_keep_their_order_and_similar_ones_are_short() {
        let many: String = (1..=30).map(|subnet| format!("10.{subnet}.7.2 ")).collect();
        for (offer, len) in [
            (offer("192.168.7.2", ""), 8),
            (offer("10.1.7.2 fe80::1:2:3:4", ""), 18),
            (offer("fd00:1::2 10.1.7.2 fd00:2::2", "10.2.7.2 ::"), 31),
            (offer(&many, ""), 66),
        ] {
            let address = offer.encode().unwrap();
            assert_eq!(address.bytes().len(), len, "{offer:?}");
            assert_eq!(Offer::decode(&address).unwrap(), offer);
        }
    }

    #[test]
    fn a_cut_or_empty_list_is_refused() {
        let whole = offer("2001:db8::7", "").encode().unwrap();
        for len in 0..whole.bytes().len() {
            assert!(Offer::decode(&Address::new(&whole.bytes()[..len]).unwrap()).is_err());
        }
        assert!(Offer::decode(&offer("", "10.0.0.1").encode().unwrap()).is_err());
    }
}
