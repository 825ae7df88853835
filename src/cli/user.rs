//! `ferrymq user`, which edits and lists the users file.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use ferrymq_auth::{
    self as auth, Grant, PasswordHash, Permission, Permissions, UserEntry, UserList, UserName,
};
use ferrymq_cli::tabulate;

use super::serve::FileOptions;
use crate::config;

const EXAMPLES: &str = "Examples:
  ferrymq user add root --admin
  ferrymq user add shop --send 'orders.>' --consume /topic/prices < password.txt
  ferrymq user add prometheus --monitor
  ferrymq user grant shop --consume 'DLQ.orders.>'

A running broker follows at once. A user who loses anything is disconnected.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Options {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    files: FileOptions,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Adds a user, with a password from a prompt or standard input
    Add {
        name: UserName,
        #[command(flatten)]
        permissions: PermissionFlags,
        /// The user logs in only with a client certificate that has this common name
        #[arg(long)]
        no_password: bool,
    },
    /// Removes a user
    Remove { name: UserName },
    /// Lists the users and their permissions
    List,
    /// Sets a user's password, from a prompt or standard input
    Passwd { name: UserName },
    /// Gives a user more permissions
    Grant {
        name: UserName,
        #[command(flatten)]
        permissions: PermissionFlags,
    },
    /// Takes back permissions, named as they were granted
    Revoke {
        name: UserName,
        #[command(flatten)]
        permissions: PermissionFlags,
    },
}

/// The command-line form of a user's roles and [`Permissions`].
#[derive(clap::Args)]
struct PermissionFlags {
    /// Every permission on every name, and the view of the whole broker
    #[arg(long)]
    admin: bool,
    /// May read the metrics and every destination's figures, but no message
    #[arg(long)]
    monitor: bool,
    /// Has the permissions of a role that the users file defines; repeatable
    #[arg(long = "role", value_name = "NAME")]
    roles: Vec<String>,
    /// May pass on messages with another user's JMSXUserID, as a bridge or node does
    #[arg(long)]
    trusted: bool,
    /// May send to these names, such as 'orders.>' or /topic/prices; repeatable
    #[arg(long, value_name = "PATTERN")]
    send: Vec<Grant>,
    /// May consume from and browse these names; repeatable
    #[arg(long, value_name = "PATTERN")]
    consume: Vec<Grant>,
    /// May create, pause, purge and delete these names; repeatable
    #[arg(long, value_name = "PATTERN")]
    manage: Vec<Grant>,
}

impl From<PermissionFlags> for UserEntry {
    fn from(flags: PermissionFlags) -> Self {
        let PermissionFlags { admin, monitor, roles, trusted, send, consume, manage } = flags;
        let permissions = Permissions { admin, monitor, trusted, send, consume, manage };
        Self { password: None, roles, permissions }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error(transparent)]
    List(#[from] auth::Error),
    #[error("there is already a user {0:?}; see `ferrymq user passwd` and `ferrymq user grant`")]
    Exists(String),
    #[error("there is no user {0:?} in {1}")]
    Unknown(String, PathBuf),
    #[error("the user has no such permission: {0}")]
    NotGranted(String),
    #[error(
        "name a permission: --send, --consume, --manage, --admin, --monitor, --trusted or --role"
    )]
    NoPermission,
    #[error("{0}")]
    Password(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(super) fn run(Options { action, files }: Options) -> Result<(), Error> {
    let path = files.load()?.users_file();
    let unknown = |name: &UserName| Error::Unknown(name.0.clone(), path.clone());
    let change = |name: &UserName, change: &dyn Fn(&mut UserEntry) -> Result<(), Error>| {
        UserList::edit(&path, |list| change(list.users.get_mut(name).ok_or_else(|| unknown(name))?))
    };
    let (done, name) = match action {
        Action::List => return list(UserList::read(&path)?, path),
        Action::Add { name, permissions, no_password } => {
            let password = (!no_password).then(read_password).transpose()?;
            let entry = UserEntry { password, ..permissions.into() };
            UserList::edit(&path, |list| {
                let earlier = list.users.insert(name.clone(), entry);
                earlier.map_or(Ok(()), |_| Err(Error::Exists(name.0.clone())))
            })?;
            ("added", name)
        }
        Action::Remove { name } => {
            UserList::edit(&path, |list| {
                list.users.remove(&name).map(drop).ok_or_else(|| unknown(&name))
            })?;
            ("removed", name)
        }
        Action::Passwd { name } => {
            let password = read_password()?;
            change(&name, &|entry| {
                entry.password = Some(password.clone());
                Ok(())
            })?;
            ("changed", name)
        }
        Action::Grant { name, permissions } => {
            let permissions = at_least_one(permissions)?;
            change(&name, &|entry| {
                grant(entry, &permissions);
                Ok(())
            })?;
            ("changed", name)
        }
        Action::Revoke { name, permissions } => {
            let permissions = at_least_one(permissions)?;
            change(&name, &|entry| revoke(entry, &permissions))?;
            ("changed", name)
        }
    };
    Ok(writeln!(io::stdout(), "{done} the user {:?} in {}", name.0, path.display())?)
}

/// Returns the roles and permissions that the flags name, of which there must be one.
fn at_least_one(flags: PermissionFlags) -> Result<UserEntry, Error> {
    let named = UserEntry::from(flags);
    let is_empty = named.roles.is_empty() && named.permissions == Permissions::default();
    if is_empty { Err(Error::NoPermission) } else { Ok(named) }
}

fn grant(entry: &mut UserEntry, more: &UserEntry) {
    entry.roles.retain(|role| !more.roles.contains(role));
    entry.roles.extend_from_slice(&more.roles);
    entry.permissions.add(&more.permissions);
}

/// Removes the roles and permissions in `less`. A pattern that was never granted is an error, because the
/// operator would otherwise believe that those names are now denied.
fn revoke(entry: &mut UserEntry, less: &UserEntry) -> Result<(), Error> {
    for lost in &less.roles {
        if entry.roles.extract_if(.., |role| role == lost).count() == 0 {
            return Err(Error::NotGranted(format!("--role '{lost}'")));
        }
    }
    let (permissions, less) = (&mut entry.permissions, &less.permissions);
    for (name, has, loses) in [
        ("--admin", &mut permissions.admin, less.admin),
        ("--monitor", &mut permissions.monitor, less.monitor),
        ("--trusted", &mut permissions.trusted, less.trusted),
    ] {
        if loses && !std::mem::take(has) {
            return Err(Error::NotGranted(name.into()));
        }
    }
    for permission in Permission::ALL {
        for lost in less.grants(permission) {
            if permissions.grants_mut(permission).extract_if(.., |grant| grant == lost).count() == 0
            {
                return Err(Error::NotGranted(format!("--{permission} '{lost}'")));
            }
        }
    }
    Ok(())
}

fn list(list: Option<UserList>, path: PathBuf) -> Result<(), Error> {
    let Some(UserList { users, .. }) = list else {
        eprintln!("there are no users: {} does not exist", path.display());
        return Ok(());
    };
    let rows =
        users.into_iter().map(|(UserName(name), UserEntry { password, roles, permissions })| {
            let login = if password.is_some() { "password" } else { "certificate" };
            let Permissions { admin, monitor, trusted, .. } = permissions;
            let flags = [(admin, "admin"), (monitor, "monitor"), (trusted, "trusted")];
            let flags =
                flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag.into());
            let roles = roles.iter().map(|role| format!("role:{role}"));
            let roles = flags.chain(roles).collect::<Vec<_>>().join(" ");
            let [send, consume, manage] = Permission::ALL.map(|permission| {
                permissions
                    .grants(permission)
                    .iter()
                    .map(Grant::to_string)
                    .collect::<Vec<_>>()
                    .join(" ")
            });
            [name, login.into(), roles, send, consume, manage]
        });
    let headings = ["USER", "LOGIN", "ROLES", "SEND", "CONSUME", "MANAGE"];
    Ok(writeln!(io::stdout(), "{}", tabulate(Some(headings), rows))?)
}

fn read_password() -> Result<PasswordHash, Error> {
    let password = if io::stdin().is_terminal() {
        let password = rpassword::prompt_password("Password: ")?;
        if password != rpassword::prompt_password("Again: ")? {
            return Err(Error::Password("the passwords differ"));
        }
        password
    } else {
        let line = io::stdin().lines().next().transpose()?.unwrap_or_default();
        line.trim_start_matches('\u{feff}').into()
    };
    PasswordHash::new(&password).map_err(Error::Password)
}
