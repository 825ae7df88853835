<!-- These elements are added to broker.xml for each broker of a replicated pair. -->
<connectors>
  <connector name="own">tcp://127.0.0.1:$own?$tcp</connector>
  <connector name="other">tcp://127.0.0.1:$other?$tcp</connector>
</connectors>

<ha-policy>
  <replication><$role/></replication>
</ha-policy>

<cluster-connections>
  <cluster-connection name="pair">
    <connector-ref>own</connector-ref>
    <static-connectors>
      <connector-ref>other</connector-ref>
    </static-connectors>
  </cluster-connection>
</cluster-connections>
