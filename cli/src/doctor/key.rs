//! Whether a job's traffic would be encrypted.

use super::findings::{Findings, Level, Topic};
use weft_core::Env;
use weft_encryption::{KEY_FILE, Key};

pub fn examine(env: &Env, findings: &mut Findings) {
    let (level, reason) = match Key::from_env(env) {
        Ok(Some(_)) => {
            (Level::Ok, format!("on, with the key in {}", env.get(KEY_FILE).unwrap_or_default()))
        }
        Ok(None) => (Level::Note, format!("off, since {KEY_FILE} is not set")),
        // The reason is among the transports' findings, since it keeps Weft from starting.
        Err(_) => (Level::Note, format!("{KEY_FILE} is set, but gives no key")),
    };
    findings.add(Topic::Transports, level, "encryption", reason);
}
