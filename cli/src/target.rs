//! The choice of what to test: plugin files, or the transports linked into this program.

use crate::child::{self, ChildMessage, Supervised};
use crate::exit::{Failure, Result, Status};
use crate::output::{Output, note};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use weft_core::transport::Transport;
use weft_core::{Device, DeviceId, Env, Report};
use weft_encryption::{KEY_FILE, Key};
use weft_foreign::{ABI_VERSIONS, Foreign};

#[derive(clap::Args)]
pub struct TargetArgs {
    /// A plugin's file, or a name as in NCCL_NET_PLUGIN [default: the Weft built into this program]
    #[arg(long, value_name = "PATH")]
    plugin: Vec<PathBuf>,
    /// A transport built into this program, as in WEFT_TRANSPORT
    #[arg(long, value_name = "NAME")]
    transport: Vec<String>,
    /// The plugin's ABI version, 6 to 12 [default: its newest]
    #[arg(long, value_name = "N", requires = "plugin", value_parser = abi_version)]
    abi: Option<u32>,
}

fn abi_version(text: &str) -> Result<u32, String> {
    let (first, last) = ABI_VERSIONS.into_inner();
    let version = text.trim_start_matches(['v', 'V']).parse().ok();
    version
        .filter(|version| ABI_VERSIONS.contains(version))
        .ok_or(format!("expected {first} to {last}"))
}

impl TargetArgs {
    /// The plugins, then the transports. There is at least one.
    pub fn all(&self) -> Vec<Target> {
        let plugin = |name: &PathBuf| Target::Plugin { name: name.clone(), abi: self.abi };
        let linked = |name: &String| Target::Linked(Some(name.clone()));
        let mut all: Vec<_> = self.plugin.iter().map(plugin).collect();
        all.extend(self.transport.iter().map(linked));
        if all.is_empty() { vec![Target::Linked(None)] } else { all }
    }

    pub fn one(&self) -> Result<Target> {
        let [target] = self.all().try_into().map_err(|_| {
            Failure::usage(
                "give one --plugin or one --transport; WEFT_TRANSPORT picks the transport inside \
                 Weft's plugin",
            )
        })?;
        Ok(target)
    }
}

/// What a command loads and tests. Reports call it the subject.
#[derive(Clone)]
pub enum Target {
    Plugin {
        name: PathBuf,
        abi: Option<u32>,
    },
    /// With no name, the one that `WEFT_TRANSPORT` picks.
    Linked(Option<String>),
}

/// What a target turned out to be, as reports show it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    /// A short name for rows and legends.
    pub label: String,
    /// The plugin's net name, or the transport's.
    pub name: String,
    pub path: Option<String>,
    pub abi: Option<u32>,
    pub devices: Vec<String>,
}

impl Identity {
    /// Another maker's plugin runs as it always does, and the user must not think otherwise.
    fn warn_of_unused_key(&self) {
        if self.path.is_some() && self.name != "weft" && Env::capture().contains(KEY_FILE) {
            note(&format!(
                "{KEY_FILE} is set, but {} is not Weft's plugin, and may not encrypt",
                self.label
            ));
        }
    }

    /// Fails unless `device` exists.
    pub fn device(&self, device: DeviceId) -> Result<&str> {
        self.devices.get(device).map(String::as_str).ok_or_else(|| {
            let number = |(index, name)| format!("{index} ({name})");
            let devices: Vec<_> = self.devices.iter().enumerate().map(number).collect();
            Failure::usage(format!(
                "{} has no device {device}, only {}; NCCL_SOCKET_IFNAME and NCCL_IB_HCA choose them",
                self.label,
                devices.join(", ")
            ))
        })
    }
}

impl std::fmt::Display for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.path, self.abi) {
            (Some(path), Some(abi)) => write!(f, "{} from {path}, ABI v{abi}", self.name),
            _ => write!(f, "Weft's built-in {} transport", self.name),
        }
    }
}

impl Target {
    /// Loads it into this process. A failure has the exit status of a loading error.
    pub fn open(&self) -> Result<(Box<dyn Transport>, Identity)> {
        // A plugin might put this error off until its first connection.
        Key::from_env(&Env::capture()).map_err(Failure::usage)?;
        let (transport, file): (Box<dyn Transport>, _) = match self {
            Self::Plugin { name, abi } => {
                // SAFETY: running the plugin that the user named is what this program is for.
                let plugin = unsafe { Foreign::load(name, *abi) }.map_err(Failure::usage)?;
                let file = (plugin.path().to_owned(), plugin.abi());
                (Box::new(plugin), Some(file))
            }
            Self::Linked(name) => (open_linked(name.as_deref()).map_err(Failure::usage)?, None),
        };
        let name = transport.name().to_owned();
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let file_name = file.as_ref().and_then(|(path, _)| path.file_name());
        let identity = Identity {
            label: file_name.map_or_else(|| name.clone(), |name| text(name.as_ref())),
            name,
            path: file.as_ref().map(|(path, _)| text(path)),
            abi: file.map(|(_, abi)| abi),
            devices: transport.devices().into_iter().map(|Device { name, .. }| name).collect(),
        };
        identity.warn_of_unused_key();
        Ok((transport, identity))
    }

    /// Fails if a plugin crashes or hangs while it loads in a child, as it then would in here.
    pub fn survives_loading(&self, patience: Duration) -> Result<()> {
        let Self::Plugin { name, .. } = self else { return Ok(()) };
        let mut child = child::this_program()?;
        child.arg("check").args(self.arguments()).arg("--child").env_remove("NCCL_DEBUG");
        // A large plugin takes a while to load, however short the user wants other waits.
        let patience = patience.max(Duration::from_secs(5));
        match child::supervise::<IgnoredAny>(&mut child, patience)? {
            Supervised { answer: None, abnormal_end: Some(abnormal_end), .. } => {
                Err(Failure::usage(format!("{} {abnormal_end}; run `weft check`", name.display())))
            }
            _ => Ok(()),
        }
    }

    /// The child's part of [`probe`].
    pub fn answer_probe(&self, output: &mut Output) -> Result<Status> {
        output.write(&ChildMessage::<()>::Step("loading and calling init".into()).encode())?;
        let opened = self.open();
        let answer = opened.as_ref().map(|(_, identity)| identity).map_err(|cause| &cause.message);
        child::answer_and_exit(answer, output)
    }

    /// The arguments that choose it again.
    pub fn arguments(&self) -> Vec<OsString> {
        match self {
            Self::Plugin { name, abi } => {
                let abi = abi.iter().flat_map(|abi| ["--abi".into(), abi.to_string().into()]);
                ["--plugin".into(), name.into()].into_iter().chain(abi).collect()
            }
            Self::Linked(Some(name)) => vec!["--transport".into(), name.into()],
            Self::Linked(None) => Vec::new(),
        }
    }
}

/// Loads a target in a child that calls [`Target::answer_probe`], since even that may crash.
pub fn probe(child: &mut Command, patience: Duration) -> Result<Identity> {
    let Supervised { answer, abnormal_end, log } = child::supervise(child, patience)?;
    let no_answer = || {
        let last_line = log.last().map(|line| format!(", after printing: {line}"));
        Err(format!(
            "the plugin {}{}",
            abnormal_end.unwrap_or_default(),
            last_line.unwrap_or_default()
        ))
    };
    answer.unwrap_or_else(no_answer).inspect(Identity::warn_of_unused_key).map_err(Failure::usage)
}

pub fn open_linked(name: Option<&str>) -> weft_core::Result<Box<dyn Transport>> {
    let env = name.iter().fold(Env::capture(), |env, name| env.with("WEFT_TRANSPORT", name));
    let mut report = Report::default();
    let transport = weft_bundle::open(&env, &mut report);
    for finding in report.findings() {
        match finding.verdict {
            weft_core::Verdict::Warning => weft_core::warn!("{finding}"),
            _ => weft_core::info!("{finding}"),
        }
    }
    transport
}

/// Keeps a test between processes of one machine on loopback, unless the user chose interfaces.
///
/// # Safety
/// The process must have no other thread yet.
pub unsafe fn default_to_loopback() {
    if Env::capture().get("NCCL_SOCKET_IFNAME").is_none() {
        // SAFETY: no other thread can be reading the environment.
        unsafe { std::env::set_var("NCCL_SOCKET_IFNAME", "=lo") };
    }
}

/// The same for a job of so many `ranks` on this host, whose transports share out its cores.
///
/// # Safety
/// The process must have no other thread yet.
pub unsafe fn share_this_host(ranks: usize) {
    // SAFETY: no other thread can be reading the environment.
    unsafe {
        default_to_loopback();
        std::env::set_var("LOCAL_WORLD_SIZE", ranks.to_string());
    }
}
