//! The first note each way on a new link.

use super::record::Generations;
use super::{Secret, check_preface, write_preface};
use crate::rails::MAX_RAILS;
use weft_core::fabric::{Address, NOTE_BYTES};
use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

/// The longest eager message that any two ends may agree on.
pub const MAX_EAGER: usize = 64 << 10;

/// One of the addresses at which an end listens.
#[derive(Clone, Debug, PartialEq)]
pub struct Door {
    pub address: Address,
    /// It shares the connection's load. Otherwise it is a spare.
    pub near: bool,
    /// Its device's [`plane_id`](weft_core::Device::plane_id).
    pub plane: Option<u16>,
}

impl Door {
    const IS_NEAR: u8 = 1;
    /// The plane follows the flags. A handle has no room to spare for those that have none.
    const HAS_PLANE: u8 = 2;

    pub(super) fn write_those_that_fit(doors: &[Self], writer: &mut Writer<'_>) {
        let mut room = writer.room() - 1;
        let fits = |door: &&Self| {
            let len = 2 + door.plane.map_or(0, |_| size_of::<u16>()) + door.address.bytes().len();
            room.checked_sub(len).map(|left| room = left).is_some()
        };
        let count = doors.iter().take(MAX_RAILS).take_while(fits).count();
        writer.put(count as u8);
        for door in &doors[..count] {
            let flags = if door.near { Self::IS_NEAR } else { 0 };
            match door.plane {
                Some(plane) => writer.put(flags | Self::HAS_PLANE).put(plane),
                None => writer.put(flags),
            };
            writer.counted(door.address.bytes());
        }
    }

    pub(super) fn read_list(reader: &mut Reader<'_>) -> Result<Vec<Self>> {
        let count = usize::from(reader.get::<u8>()?);
        if !(1..=MAX_RAILS).contains(&count) {
            return Err(error!(Remote, "the peer listed {count} addresses"));
        }
        let door = |_| {
            let flags = reader.get::<u8>()?;
            let plane = (flags & Self::HAS_PLANE != 0).then(|| reader.get()).transpose()?;
            let address = Address::new(reader.counted()?)
                .map_err(|cause| error!(Remote, "the peer's list is damaged: {cause}"))?;
            Ok(Self { address, near: flags & Self::IS_NEAR != 0, plane })
        };
        (0..count).map(door).collect()
    }
}

/// What each end tells the other about itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Introduction {
    /// The host's name and the process id, for messages.
    pub name: String,
    /// The connection uses the lower of the two ends' limits.
    pub eager_limit: usize,
    pub doors: Vec<Door>,
}

impl Introduction {
    fn write(&self, writer: &mut Writer<'_>) {
        writer.counted(self.name.as_bytes()).put(self.eager_limit as u32);
        Door::write_those_that_fit(&self.doors, writer);
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        // The name ends up in logs and on terminals.
        let printable = |&byte: &u8| if byte.is_ascii_graphic() { byte as char } else { '?' };
        Ok(Self {
            name: reader.counted()?.iter().map(printable).collect(),
            eager_limit: (reader.get::<u32>()? as usize).min(MAX_EAGER),
            doors: Door::read_list(reader)?,
        })
    }
}

/// A sender opens a connection, or adds a link to one.
#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    pub token: Secret,
    pub connection: Secret,
    /// Only a hello of epoch 0 can open a connection.
    pub epoch: u64,
    pub rail: usize,
    pub generation: u32,
    /// The number of the first message and of the first buffer.
    pub first_sequence: u64,
    pub sender: Introduction,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Greeting {
    Hello(Hello),
    /// A receiver with no link left asks whether the sender still exists.
    Knock {
        connection: Secret,
        generations: Generations,
    },
    /// The link belongs to the connection. If `opened` it, the link is in use at once.
    Welcome {
        opened: bool,
        host: Introduction,
    },
    /// No such listener or connection lives here.
    Unknown,
}

impl Greeting {
    pub fn encode(&self) -> Vec<u8> {
        let mut note = [0; NOTE_BYTES];
        let mut writer = Writer::new(&mut note);
        write_preface(&mut writer);
        match self {
            Self::Hello(hello) => {
                writer.put(1u8).put(hello.token).put(hello.connection).put(hello.epoch);
                writer.put(hello.rail as u8).put(hello.generation).put(hello.first_sequence);
                hello.sender.write(&mut writer);
            }
            Self::Knock { connection, generations } => {
                writer.put(2u8).put(*connection).put(*generations);
            }
            Self::Welcome { opened, host } => host.write(writer.put(3u8).put(u8::from(*opened))),
            Self::Unknown => _ = writer.put(4u8),
        }
        writer.written().to_vec()
    }

    pub fn decode(note: &[u8]) -> Result<Self> {
        let reader = &mut Reader::new(note);
        check_preface(reader)?;
        Ok(match reader.get::<u8>()? {
            1 => Self::Hello(Hello {
                token: reader.get()?,
                connection: reader.get()?,
                epoch: reader.get()?,
                rail: super::record::read_rail(reader)?,
                generation: reader.get()?,
                // Far enough from the end that no counter can overflow.
                first_sequence: reader.get::<u64>()? & (u64::MAX >> 2),
                sender: Introduction::read(reader)?,
            }),
            2 => Self::Knock { connection: reader.get()?, generations: reader.get()? },
            3 => Self::Welcome {
                opened: reader.get::<u8>()? != 0,
                host: Introduction::read(reader)?,
            },
            4 => Self::Unknown,
            kind => return Err(error!(Remote, "the peer sent a greeting of unknown kind {kind}")),
        })
    }
}
