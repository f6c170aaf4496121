//! The environment as a plugin sees it under NCCL: the process's own, then nccl.conf.

use super::findings::{Findings, Level, Topic};
use serde::Serialize;
use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};
use weft_core::Env;
use weft_encryption::{KEY_FILE, printable_path};

const ENVIRONMENT: &str = "environment";
/// NCCL's own variables that decide whether Weft is used.
const SELECTORS: [&str; 3] = ["NCCL_NET_PLUGIN", "NCCL_NET", "NCCL_NET_PLUGIN_REF_COUNT"];

#[derive(Serialize)]
pub struct Setting {
    pub name: &'static str,
    pub value: Option<String>,
    /// `default`, `environment`, or a file and a line.
    pub origin: String,
}

/// Each variable's value and origin.
pub struct Config(BTreeMap<String, (String, String)>);

impl Config {
    pub fn read(findings: &mut Findings) -> Self {
        let text = |raw: std::ffi::OsString| raw.to_string_lossy().into_owned();
        let own =
            env::vars_os().map(|(name, value)| (text(name), (text(value), ENVIRONMENT.into())));
        let mut config = Self(own.collect());
        let named =
            env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
        let first = named.clone().map_or_else(|| at_home(findings), |path| vec![path]);
        for path in first.into_iter().chain(["/etc/nccl.conf".into()]) {
            match fs::read(&path) {
                Ok(bytes) if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) => findings
                    .add(Topic::Settings, Level::Warning, path.display(), "NCCL cannot read UTF-16")
                    .remedy("save it as UTF-8, with LF line endings"),
                Ok(bytes) => config.merge(&path, &String::from_utf8_lossy(&bytes), findings),
                Err(cause)
                    if cause.kind() == io::ErrorKind::NotFound && named.as_ref() != Some(&path) => {
                }
                Err(cause) => findings
                    .add(
                        Topic::Settings,
                        Level::Warning,
                        path.display(),
                        format!("NCCL skips it without a word: {cause}"),
                    )
                    .remedy("correct its path or its permissions"),
            }
        }
        config
    }

    /// For a command that does not report on the files.
    pub fn read_quietly() -> Self {
        Self::read(&mut Findings::default())
    }

    /// NCCL takes each line as it stands, and the first value of a name wins.
    fn merge(&mut self, path: &Path, text: &str, findings: &mut Findings) {
        let is_comment = |line: &str| line.trim_start_matches('\u{feff}').trim().starts_with('#');
        for (index, line) in text.split('\n').enumerate().filter(|(_, line)| !is_comment(line)) {
            // To NCCL, a NUL ends the line.
            let line = line.split('\0').next().unwrap_or_default();
            let Some((name, given)) = line.split_once('=') else { continue };
            let value = given.strip_suffix('\r').unwrap_or(given);
            let origin = format!("{}:{}", path.display(), index + 1);
            let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let meant =
                name.rsplit(|c| !is_name(c)).find(|word| !word.is_empty()).unwrap_or_default();
            if meant != name {
                findings
                    .add(
                        Topic::Settings,
                        Level::Warning,
                        &origin,
                        format!("NCCL takes {name:?} for the name, so the line has no effect"),
                    )
                    .remedy(format!("write {meant}={}", value.trim()));
            } else if name.starts_with("LD_") {
                findings
                    .add(
                        Topic::Settings,
                        Level::Warning,
                        &origin,
                        format!("{name} has no effect here: the loader has read it already"),
                    )
                    .remedy("set it in the job's environment");
            } else if !name.is_empty() && !self.0.contains_key(name) {
                // Weft's own values may end in a CR.
                if value != given && !name.starts_with("WEFT_") {
                    let is_fatal =
                        matches!(name, "NCCL_NET_PLUGIN" | "NCCL_NET" | "NCCL_SOCKET_IFNAME");
                    findings
                        .add(
                            Topic::Settings,
                            if is_fatal { Level::Problem } else { Level::Warning },
                            &origin,
                            format!("NCCL before 2.30 takes the line's CR for part of {name}"),
                        )
                        .remedy("save the file with LF line endings");
                }
                self.0.insert(name.into(), (value.into(), origin));
            }
        }
    }

    /// A variable exactly as NCCL sees it, unless it is empty.
    pub fn raw(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|(value, _)| value.as_str()).filter(|value| !value.is_empty())
    }

    /// Every variable, as a plugin would capture them.
    pub fn env(&self) -> Env {
        self.0.iter().fold(Env::default(), |env, (name, (value, _))| env.with(name, value))
    }

    /// Adds the files' variables to this process's, as NCCL does. Fabric libraries read them there.
    ///
    /// # Safety
    /// The process must have no other thread yet.
    pub unsafe fn apply(&self) {
        for (name, (value, _)) in self.0.iter().filter(|(_, (_, origin))| origin != ENVIRONMENT) {
            // SAFETY: no other thread can be reading the environment.
            unsafe { env::set_var(name, value) };
        }
    }

    pub fn settings(&self, env: &Env) -> Vec<Setting> {
        let selectors = SELECTORS.map(|name| (name, self.raw(name), ""));
        let declared = weft_bundle::settings().into_iter();
        let declared =
            declared.map(|setting| (setting.name, env.get(setting.name), setting.default));
        let setting = |(name, given, default): (&'static str, Option<&str>, &str)| {
            let origin = given.and(self.0.get(name)).map_or("default", |(_, origin)| origin).into();
            let value = given.or(Some(default)).filter(|value| !value.is_empty());
            let show = |value: &str| match name {
                KEY_FILE => printable_path(value.as_ref()),
                _ => value.into(),
            };
            let value = value.map(show);
            Setting { name, value, origin }
        };
        selectors.into_iter().chain(declared).map(setting).collect()
    }
}

/// The files in the user's home. NCCL changed how it finds that in 2.30, so there may be two.
fn at_home(findings: &mut Findings) -> Vec<PathBuf> {
    // SAFETY: an entry is null or has a terminated home, and no other thread looks one up.
    let listed = unsafe {
        let entry = libc::getpwuid(libc::getuid()).as_ref();
        entry.map(|entry| OsStr::from_bytes(CStr::from_ptr(entry.pw_dir).to_bytes()).to_owned())
    };
    let existing =
        |home| Some(PathBuf::from(home?).join(".nccl.conf")).filter(|path| path.exists());
    let (newer, older) = (existing(env::var_os("HOME")), existing(listed));
    let canonical = |path: &Option<PathBuf>| fs::canonicalize(path.as_ref()?).ok();
    if canonical(&newer) == canonical(&older) {
        return newer.into_iter().collect();
    }
    let homes = [
        (newer, "only NCCL 2.30 and later read it: HOME is not this user's home in /etc/passwd"),
        (older, "only NCCL before 2.30 reads it: HOME is not this user's home in /etc/passwd"),
    ];
    let warn = |(path, reason): (Option<PathBuf>, &str)| {
        let finding =
            findings.add(Topic::Settings, Level::Warning, path.as_ref()?.display(), reason);
        finding.remedy("name the file that is meant in NCCL_CONF_FILE");
        path
    };
    homes.into_iter().filter_map(warn).collect()
}
