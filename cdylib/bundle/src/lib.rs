//! The transports that ship with Weft, and the choice among them.

mod cards;

pub use weft_libfabric::JobDefault;

use std::path::Path;
use weft_core::fabric::Fabric;
use weft_core::settings::{Declaration, Value};
use weft_core::transport::Transport;
use weft_core::{Context, Env, Report, Result, Verdict, error, settings};
use weft_encryption::{KEY_FILE, Key};
use weft_engine::{Engine, Mixed};
use weft_loader::{Library, Wanted};

const LIBFABRIC: &str = weft_libfabric::Libfabric::NAME;
const TCP: &str = weft_tcp::Tcp::NAME;
const CANNOT_ENCRYPT: &str = "it cannot encrypt, and WEFT_KEY_FILE is set";

/// What `auto` takes from an RDMA host to a peer that RDMA does not reach.
type Fallback = weft_staging::Staged<weft_tcp::Tcp>;

type Open = fn(&Env, &mut Report) -> Result<Box<dyn Transport>>;

/// One transport that ships with Weft.
#[non_exhaustive]
pub struct Bundled {
    /// Its name in `WEFT_TRANSPORT`.
    pub name: &'static str,
    /// Opens it, and says in the report what it found.
    pub open: fn(&Env, &mut Report) -> Result<Box<dyn Transport>>,
    /// The same for `auto`, which gives it a fallback.
    open_for_auto: Open,
    settings: &'static [Declaration],
    /// Why `auto` does not even load it on this host, if it does not.
    passed_over: fn(&Env) -> Option<String>,
}

fn open_engine<F: Fabric>(env: &Env, report: &mut Report) -> Result<Box<dyn Transport>> {
    if ignores_key(F::NAME, env) {
        return Err(error!(
            Usage,
            "{CANNOT_ENCRYPT}; use TCP, as WEFT_TRANSPORT=auto does, or unset {KEY_FILE} to run unencrypted"
        ));
    }
    Ok(Box::new(Engine::<F>::open(env, report)?))
}

/// Whether there is a key that `transport` would not use. The others' payload never passes
/// through the CPU, or does so inside another library.
fn ignores_key(transport: &str, env: &Env) -> bool {
    env.contains(KEY_FILE) && transport != TCP
}

impl Bundled {
    const fn of<F: Fabric>(passed_over: fn(&Env) -> Option<String>) -> Self {
        let open = open_engine::<F>;
        Self { name: F::NAME, open, open_for_auto: open, settings: F::SETTINGS, passed_over }
    }

    const fn with_fallback<F: Fabric>(passed_over: fn(&Env) -> Option<String>) -> Self {
        Self { open_for_auto: open_engine::<Mixed<F, Fallback>>, ..Self::of::<F>(passed_over) }
    }

    fn reason_to_pass_over(&self, env: &Env) -> Option<String> {
        let for_key = ignores_key(self.name, env).then(|| CANNOT_ENCRYPT.into());
        for_key.or_else(|| (self.passed_over)(env))
    }
}

/// The transports, in the order in which `auto` tries them.
pub const TRANSPORTS: &[Bundled] = &[
    // Verbs also sees EFA and Omni-Path cards, and drives them badly or not at all.
    Bundled::with_fallback::<weft_libfabric::Libfabric>(weft_libfabric::passed_over),
    Bundled::with_fallback::<weft_verbs::Verbs>(|_| None),
    Bundled::of::<weft_ucx::Ucx>(|_| Some("it is used only with WEFT_TRANSPORT=ucx".into())),
    // Every host has TCP, so it comes last.
    Bundled::of::<weft_tcp::Tcp>(|_| None),
];

struct Named(&'static Bundled);

impl Value for Named {
    fn parse(text: &str) -> Option<Self> {
        TRANSPORTS.iter().find(|bundled| bundled.name.eq_ignore_ascii_case(text)).map(Self)
    }

    fn expected() -> String {
        let names: Vec<_> = TRANSPORTS.iter().map(|bundled| bundled.name).collect();
        format!("one of {}", names.join(", "))
    }
}

settings! {
    struct Settings {
        /// The transport. `auto` takes the fastest that works here, and TCP to any peer that it does
        /// not reach. One that is asked for by name never becomes another.
        transport: Option<Named> = ("WEFT_TRANSPORT", "auto"),
        /// Steer NCCL's choice of algorithm, protocol and channels where some rank may be on TCP. A
        /// host on TCP also tells it that its interfaces have at least 240 Gbit/s in all. Another
        /// tuner or `NCCL_CTA_POLICY=EFFICIENCY` turns it off too; for that policy in an
        /// `ncclConfig_t`, turn it off here. It must be the same on every rank.
        tuner: bool = ("WEFT_TUNER", "on"),
    }
}

/// Every setting that the shipped library reads.
pub fn settings() -> Vec<&'static Declaration> {
    let of_transports = TRANSPORTS.iter().rev().flat_map(|bundled| bundled.settings);
    let mut all: Vec<&Declaration> = Vec::new();
    let general = [Settings::DECLARED, weft_encryption::SETTINGS, weft_engine::SETTINGS];
    for declaration in general.into_iter().flatten().chain(of_transports) {
        if all.iter().all(|known| known.name != declaration.name) {
            all.push(declaration);
        }
    }
    all
}

/// Whether the settings leave room for Weft's tuner. They are the same on every rank.
pub fn may_want_tuning(env: &Env) -> bool {
    let Ok(Settings { transport, tuner }) = Settings::read(env) else { return false };
    // NCCL ignores this policy under any tuner. It reads either a digit or a list of names.
    let asks_for_efficiency = env.get("NCCL_CTA_POLICY").is_some_and(|policy| {
        policy.starts_with('1') || policy.to_uppercase().contains("EFFICIENCY")
    });
    // A host that names its transport may share a job with one on `auto`, unless that is UCX.
    tuner
        && transport.is_none_or(|Named(chosen)| chosen.name != weft_ucx::Ucx::NAME)
        && env.get("NCCL_NET").is_none_or(|net| net.eq_ignore_ascii_case("weft"))
        && env.get("NCCL_TUNER_PLUGIN").is_none()
        && !asks_for_efficiency
}

/// Whether NCCL should find Weft's tuner. Ranks that differed in this would hang, so it does not
/// depend on their hardware.
pub fn offers_tuner(env: &Env) -> bool {
    const USERS_TUNER: Wanted = Wanted::new("libnccl-tuner.so", "a tuner");
    // SAFETY: NCCL is about to load the same library.
    let has_other_tuner = || unsafe { Library::open(&USERS_TUNER, None) }.is_ok();
    may_want_tuning(env) && !has_other_tuner()
}

/// Whether the speeds of `transport` should be corrected for NCCL's cost model, where the tuner is
/// offered. Ranks may differ in this, so nothing that they must agree on may depend on it.
pub fn wants_scaled_speeds(transport: &dyn Transport) -> bool {
    transport.name() == TCP
}

/// Whether a job here would try libfabric, the one transport that has [`JobDefault`]s.
pub fn may_have_defaults(env: &Env) -> bool {
    if ignores_key(LIBFABRIC, env) {
        return false;
    }
    Settings::read(env).is_ok_and(|settings| match settings.transport {
        Some(Named(chosen)) => chosen.name == LIBFABRIC,
        None => weft_libfabric::passed_over(env).is_none(),
    })
}

/// The defaults of this host that `env` lacks. Where it [may have some](may_have_defaults), this
/// starts libfabric and CUDA.
pub fn missing_defaults(env: &Env) -> Vec<JobDefault> {
    if may_have_defaults(env) { weft_libfabric::missing_defaults(env) } else { Vec::new() }
}

/// Whether NCCL would find an env plugin unasked.
pub fn has_other_env_plugin() -> bool {
    const USERS_PLUGIN: Wanted = Wanted::new("libnccl-env.so", "an env plugin");
    // SAFETY: NCCL is about to load the same library.
    unsafe { Library::open(&USERS_PLUGIN, None) }.is_ok()
}

/// Opens the transport that `WEFT_TRANSPORT` selects.
pub fn open(env: &Env, report: &mut Report) -> Result<Box<dyn Transport>> {
    let settings = settings();
    env.report_unknown(&settings, report);
    // A bad value must stop the job, not quietly steer `auto` to a slower transport.
    for ours in settings.iter().filter(|declaration| declaration.name.starts_with("WEFT_")) {
        (ours.check)(env)?;
    }
    Key::from_env(env)?;
    if let Some(Named(chosen)) = Settings::read(env)?.transport {
        return (chosen.open)(env, report).context(|| format!("WEFT_TRANSPORT={}", chosen.name));
    }
    let (mut reasons, mut native_failure) = (Vec::new(), None::<String>);
    for bundled in TRANSPORTS {
        let reason = match bundled.reason_to_pass_over(env) {
            Some(reason) => reason,
            None => match (bundled.open_for_auto)(env, report) {
                Ok(transport) => {
                    if let Some(cause) = &native_failure {
                        cards::warn_of_native(bundled.name, cause, report);
                    } else if bundled.name == TCP {
                        cards::warn_of_unused(Path::new("/sys"), env, &reasons, report);
                    }
                    return Ok(transport);
                }
                // So must a list of devices that matches nothing.
                Err(error) if error.kind() == weft_core::ErrorKind::Usage => return Err(error),
                Err(error) => {
                    if bundled.name == LIBFABRIC {
                        native_failure = Some(error.to_string());
                    }
                    error.to_string()
                }
            },
        };
        reasons.push(format!("{}: {reason}", bundled.name));
        report.add(Verdict::Skipped, bundled.name, reason);
    }
    reasons.reverse();
    Err(error!(System, "no transport works here. {}", reasons.join(". ")))
}
