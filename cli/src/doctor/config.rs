//! The environment as a plugin sees it under NCCL: the process's own, then nccl.conf.

use super::findings::{Findings, Level, Topic};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};
use weft_core::Env;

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
        let at_home = env::var_os("HOME").map(|home| Path::new(&home).join(".nccl.conf"));
        for path in named.clone().or(at_home).into_iter().chain(["/etc/nccl.conf".into()]) {
            match fs::read(&path) {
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

    /// NCCL takes each line as it stands, and the first value of a name wins.
    fn merge(&mut self, path: &Path, text: &str, findings: &mut Findings) {
        for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.starts_with('#')) {
            let Some((name, value)) = line.split_once('=') else { continue };
            let origin = format!("{}:{}", path.display(), index + 1);
            let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let meant =
                name.rsplit(|c| !is_name(c)).find(|word| !word.is_empty()).unwrap_or_default();
            if meant != name && !name.trim_start().starts_with('#') {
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
            } else if meant == name && !name.is_empty() && !value.contains('\0') {
                self.0.entry(name.into()).or_insert((value.into(), origin));
            }
        }
    }

    /// A variable exactly as NCCL sees it, unless it is empty.
    pub fn raw(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|(value, _)| value.as_str()).filter(|value| !value.is_empty())
    }

    /// The variables that only the files set.
    pub fn additions(&self) -> impl Iterator<Item = (&String, &String)> {
        let added = self.0.iter().filter(|(_, (_, origin))| origin != ENVIRONMENT);
        added.map(|(name, (value, _))| (name, value))
    }

    pub fn env(&self) -> Env {
        self.additions().fold(Env::capture(), |env, (name, value)| env.with(name, value))
    }

    pub fn settings(&self) -> Vec<Setting> {
        let env = self.env();
        let selectors = SELECTORS.map(|name| (name, self.raw(name), ""));
        let declared = weft_bundle::settings().into_iter();
        let declared =
            declared.map(|setting| (setting.name, env.get(setting.name), setting.default));
        let setting = |(name, given, default): (&'static str, Option<&str>, &str)| {
            let origin = given.and(self.0.get(name)).map_or("default", |(_, origin)| origin).into();
            let value = given.or(Some(default)).filter(|value| !value.is_empty()).map(Into::into);
            Setting { name, value, origin }
        };
        selectors.into_iter().chain(declared).map(setting).collect()
    }
}
