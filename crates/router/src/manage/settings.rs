//! Reports the settings that are in force on a queue or subscription.

use ferrymq_jms::Refusal;

use super::manager::{Manager, QueueRef};
use crate::policy::{SettingInForce, SettingValue};

impl Manager {
    /// Returns the settings that apply to a queue or subscription, each with its source.
    pub async fn settings_in_force(
        &self,
        queue_ref: &QueueRef,
    ) -> Result<Vec<SettingInForce>, Refusal> {
        let queue = self.find_authorized(queue_ref, None).await?;
        let destination = queue.role.policy_name().ok_or_else(|| queue_ref.not_found())?;
        let state = queue.lock();
        let [own, declared] = [state.settings(), state.declared_settings()]
            .map(|settings| settings.cloned().unwrap_or_default());
        let is_never_idle = queue.name().is_none_or(|name| name.kind().is_temporary())
            || state.is_declared()
            || state.admin_flags().kept
            || !own.is_empty();
        let is_declared = state.is_declared();
        drop(state);
        let mut all = self.router().settings.policies().in_force(destination, &own, &declared);
        all.retain(|setting| match setting.name {
            name if name.starts_with("retain_") => queue.is_retention(),
            _ if queue.is_retention() => false,
            "idle_timeout" => !is_never_idle,
            "expires_after" => !is_declared,
            _ => true,
        });
        let has_default_dlq = own.dead_letter_queue.is_none()
            && !destination.kind().is_temporary()
            && !queue.lock().policy().keeps_dead_letters;
        if has_default_dlq
            && let Some(setting) = all.iter_mut().find(|found| found.name == "dead_letter_queue")
        {
            let name = self.router().dead_letters_of(destination).name().into();
            setting.value = SettingValue::Queue(Some(name));
        }
        Ok(all)
    }
}
