//! The shared key, and the setting that names it.

use crate::key_file;
use ring::digest::{SHA256, digest};
use std::{
    fmt,
    path::{Path, PathBuf},
};
use weft_core::{Context, Env, Result, error, settings, settings::Declaration};

/// The variable that names the key file.
pub const KEY_FILE: &str = "WEFT_KEY_FILE";

/// The settings of encryption.
pub const SETTINGS: &[Declaration] = Settings::DECLARED;

/// As hexadecimal digits, this many hold 128 bits.
const SHORTEST_SECRET: usize = 32;

settings! {
    struct Settings {
        /// A file with a secret that all hosts share, as `weft key` writes. With it, Weft encrypts
        /// and authenticates its traffic, and refuses peers that have another key or none.
        /// An empty value is an error.
        file: PathBuf = ("WEFT_KEY_FILE", ""),
    }
}

/// The secret that all of a job's processes share.
#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    /// The key in the file that `WEFT_KEY_FILE` names, or `None` if there is no such variable.
    pub fn from_env(env: &Env) -> Result<Option<Self>> {
        if !env.contains(KEY_FILE) {
            return Ok(None);
        }
        let Settings { file } = Settings::read(env)?;
        // Other settings take empty for unset. Here a script's `WEFT_KEY_FILE=$misspelt` would
        // then send a whole job in the clear.
        if file.as_os_str().is_empty() {
            return Err(error!(
                Usage,
                "{KEY_FILE} is set but empty; name a key file, or unset it to run unencrypted"
            ));
        }
        Self::from_file(&file).map(Some)
    }

    fn from_file(path: &Path) -> Result<Self> {
        let key = key_file::read(path).and_then(|secret| Self::from_secret(&secret));
        key.context(|| format!("{KEY_FILE}={}", key_file::printable_path(path)))
    }

    /// The key that a file with these contents holds.
    ///
    /// Editors and secret stores change the spaces and line ends of text, so those do not count.
    /// Anything that is not text counts byte for byte.
    pub fn from_secret(contents: &[u8]) -> Result<Self> {
        let text = as_text(contents).map(|text| text.replace(is_layout, ""));
        let secret = text.as_ref().map_or(contents, String::as_bytes);
        if secret.len() < SHORTEST_SECRET {
            return Err(error!(
                Usage,
                "the secret is too short, at {} bytes of the {SHORTEST_SECRET} needed; make a key \
                 file with `weft key`",
                secret.len()
            ));
        }
        let mut key = [0; 32];
        key.copy_from_slice(digest(&SHA256, secret).as_ref());
        Ok(Self(key))
    }

    /// The key that is these bytes, which must be random.
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    pub(crate) fn bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

/// UTF-8, or the UTF-16 that PowerShell writes.
fn as_text(contents: &[u8]) -> Option<String> {
    let unit = match contents {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(contents.to_vec()).ok(),
    };
    let (pairs, []) = contents[2..].as_chunks() else { return None };
    // Random bytes may begin with the same mark, and most of those are valid UTF-16.
    String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>())
        .ok()
        .filter(|text| text.is_ascii())
}

fn is_layout(character: char) -> bool {
    const BYTE_ORDER_MARK: char = '\u{feff}';
    character.is_whitespace() || character == BYTE_ORDER_MARK
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
