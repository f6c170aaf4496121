//! Encrypts and authenticates a byte stream between two holders of one [`Key`].
//!
//! The protocol is `Noise_NNpsk0_25519_AESGCM_SHA256`: one message each way, and then records
//! under keys that no other stream has. The handshake and the [`Session`] own no socket or clock.
//!
//! ```
//! use weft_encryption::{Initiator, Key, respond};
//!
//! let key = Key::from_secret(b"a secret of thirty-two characters or more")?;
//! let (initiator, first) = Initiator::start(&key, b"what both said in the clear")?;
//! let (mut listener, second) = respond(&key, b"what both said in the clear", &first)?;
//! let mut caller = initiator.finish(&second)?;
//!
//! caller.seal(b"hello")?;
//! let len = caller.unsent().len();
//! listener.receive_room()[..len].copy_from_slice(caller.unsent());
//! caller.handle_sent(len);
//! listener.handle_received(len);
//! assert_eq!(listener.plaintext()?, b"hello");
//! # Ok::<(), weft_core::Error>(())
//! ```

#![forbid(unsafe_code)]

mod buffer;
mod handshake;
mod key;
mod key_file;
mod refusal;
mod session;

pub use handshake::{HANDSHAKE_BYTES, Initiator, respond};
pub use key::{KEY_FILE, Key, SETTINGS};
pub use key_file::{create_key_file, printable_path};
pub use refusal::Refusal;
pub use session::{RECORD_OVERHEAD, RECORD_PLAINTEXT, Session};
