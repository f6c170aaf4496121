//! A listener's address on the wire: the port, then 4 or 16 bytes of IP address.

use std::net::{IpAddr, SocketAddr};
use weft_core::fabric::Address;
use weft_core::wire::Reader;
use weft_core::{Result, error};

pub fn encode(address: SocketAddr) -> Result<Address> {
    let port = address.port().to_le_bytes();
    Address::new(&match address.ip() {
        IpAddr::V4(ip) => [&port[..], &ip.octets()].concat(),
        IpAddr::V6(ip) => [&port[..], &ip.octets()].concat(),
    })
}

pub fn decode(address: &Address) -> Result<SocketAddr> {
    let mut reader = Reader::new(address.bytes());
    let port = reader.get()?;
    let ip = match reader.rest().len() {
        4 => IpAddr::from(reader.get::<[u8; 4]>()?),
        16 => IpAddr::from(reader.get::<[u8; 16]>()?),
        len => return Err(error!(Remote, "an IP address of {len} bytes")),
    };
    Ok(SocketAddr::new(ip, port))
}
