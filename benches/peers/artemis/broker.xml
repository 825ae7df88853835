<configuration xmlns="urn:activemq">
  <core xmlns="urn:activemq:core">
    <name>race</name>
    <security-enabled>false</security-enabled>
    <jmx-management-enabled>false</jmx-management-enabled>

    <journal-type>$journal</journal-type>
    <journal-datasync>true</journal-datasync>
    <journal-sync-transactional>true</journal-sync-transactional>
    <journal-sync-non-transactional>true</journal-sync-non-transactional>
    <!-- In nanoseconds. `artemis create` sets about the time of one sync. -->
    <journal-buffer-timeout>100000</journal-buffer-timeout>
    <journal-max-io>4096</journal-max-io>
    <journal-min-files>10</journal-min-files>
    <journal-pool-files>50</journal-pool-files>
    <max-disk-usage>100</max-disk-usage>
    <global-max-size>3GB</global-max-size>

    <acceptors>$acceptors</acceptors>
    $more_settings

    <address-settings>
      <address-setting match="feature-drop-oldest">
        <default-ring-size>10000</default-ring-size>
      </address-setting>
      <!-- This is Artemis's way to take messages back from a consumer that stops acknowledging. -->
      <address-setting match="feature-ack-timeout">
        <slow-consumer-threshold>1</slow-consumer-threshold>
        <slow-consumer-threshold-measurement-unit>MESSAGES_PER_MINUTE</slow-consumer-threshold-measurement-unit>
        <slow-consumer-policy>KILL</slow-consumer-policy>
      </address-setting>
      <address-setting match="feature-replay.#">
        <retroactive-message-count>100000</retroactive-message-count>
      </address-setting>
    </address-settings>
  </core>
</configuration>
