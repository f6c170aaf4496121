//! Keeps a job that names a key from running unencrypted, whatever becomes of the plugin.

use weft_core::settings::Declaration;
use weft_core::transport::{Handle, Listener, Sender, Transport};
use weft_core::{Device, DeviceId, Env, Error, Qos, Result, error, warn};

/// Spelt out here, so that a vendor's plugin need not link the cryptography.
const KEY_FILE: &str = "WEFT_KEY_FILE";

/// Fails if there is a key, and a fabric with these `settings` would not read it.
pub fn check_is_read(settings: &[Declaration], env: &Env) -> Result<()> {
    if env.contains(KEY_FILE) && settings.iter().all(|setting| setting.name != KEY_FILE) {
        return Err(error!(
            Usage,
            "this plugin cannot encrypt, and {KEY_FILE} is set; use Weft's own plugin, or unset it \
             to run unencrypted"
        ));
    }
    Ok(())
}

/// What to do about a transport that did not open.
///
/// Unless `NCCL_NET` names a network, NCCL answers a failed `init` by taking its own, which is not
/// encrypted. So with a key `init` succeeds, and each connection fails instead.
pub fn block_fallback(env: &Env, cause: Error) -> Result<Box<dyn Transport>> {
    if !env.contains(KEY_FILE) || env.raw("NCCL_NET").is_some() {
        return Err(cause);
    }
    warn!("cannot start: {cause}. NCCL must not fall back, so every connection will fail");
    Ok(Box::new(Unusable(cause)))
}

struct Unusable(Error);

impl Transport for Unusable {
    fn name(&self) -> &str {
        "none"
    }

    /// NCCL also passes over a network that has no device.
    fn devices(&self) -> Vec<Device> {
        let mut device = Device::new("none");
        device.members = vec![0];
        vec![device]
    }

    fn listen(&self, _: DeviceId) -> Result<(Box<dyn Listener>, Handle)> {
        Err(self.0.clone())
    }

    fn connect(&self, _: DeviceId, _: &mut Handle, _: Qos) -> Result<Option<Box<dyn Sender>>> {
        Err(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fabric_has_to_declare_the_key_to_run_with_one() {
        let declared = Declaration {
            name: KEY_FILE,
            default: "",
            help: "",
            expected: String::new,
            check: |_| Ok(()),
        };
        let env = Env::default().with(KEY_FILE, "key");
        assert!(check_is_read(&[], &Env::default()).is_ok());
        assert!(check_is_read(&[declared], &env).is_ok());
        assert!(check_is_read(&[], &env).unwrap_err().to_string().contains("cannot encrypt"));
    }

    #[test]
    fn init_survives_a_failure_only_where_nccl_would_go_on_without_the_key() {
        let open = |env: &Env| block_fallback(env, error!(Usage, "the cause"));
        let env = Env::default().with(KEY_FILE, "");
        assert!(open(&Env::default()).is_err());
        assert!(open(&env.clone().with("NCCL_NET", "weft")).is_err());
        assert_eq!(open(&env).unwrap().listen(0).err().unwrap().to_string(), "the cause");
    }
}
