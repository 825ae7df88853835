<configuration xmlns="urn:activemq">
  <core xmlns="urn:activemq:core">
    <name>race</name>
    <security-enabled>false</security-enabled>
    <jmx-management-enabled>false</jmx-management-enabled>
    <global-max-size>3GB</global-max-size>

    <store>
      <database-store>
        <jdbc-driver-class-name>org.postgresql.Driver</jdbc-driver-class-name>
        <jdbc-connection-url>jdbc:postgresql://$server/$database?user=$user&amp;password=$password&amp;reWriteBatchedInserts=true</jdbc-connection-url>
        <message-table-name>messages</message-table-name>
        <bindings-table-name>bindings</bindings-table-name>
        <large-message-table-name>large_messages</large-message-table-name>
        <page-store-table-name>pages</page-store-table-name>
        <!-- In milliseconds. This is the minimum, and the default is 5. -->
        <jdbc-journal-sync-period>1</jdbc-journal-sync-period>
      </database-store>
    </store>

    <acceptors>$acceptors</acceptors>
  </core>
</configuration>
