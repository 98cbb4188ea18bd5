<?xml version="1.0" encoding="ISO-8859-1"?>
<modeling>
<parameters>
 <i name="EDIFF"> 0.00001000</i>
 <i type="int" name="NELM"> 60</i>
 <i name="PSTRESS"> 10.0</i>
 <separator name="response functions"><i type="int" name="NELM"> 1</i></separator>
</parameters>
<atominfo><array name="atoms" ><set>
 <rc><c>O </c><c>1</c></rc>
 <rc><c>H </c><c>2</c></rc>
</set></array></atominfo>
<calculation>
<scstep><energy><i name="e_fr_energy"> -14.49999990 </i></energy></scstep>
<scstep><energy><i name="e_fr_energy"> -14.50000000 </i></energy></scstep>
<structure><crystal>
<varray name="basis" >
 <v>    4.00000000    0.00000000    0.00000000 </v>
 <v>    1.00000000    5.00000000    0.00000000 </v>
 <v>    0.50000000    0.25000000    6.00000000 </v>
</varray>
</crystal>
<varray name="positions" >
 <v>    0.00937500    0.03750000    0.05000000 </v>
 <v>    0.22062500    0.07583333    0.08333333 </v>
</varray>
</structure>
<varray name="forces" >
 <v>    0.50000000   -0.25000000    0.12500000 </v>
 <v>   -0.50000000    0.25000000   -0.12500000 </v>
</varray>
<varray name="stress" >
 <v>   -1.60217663   -9.61305980   -8.01088317 </v>
 <v>   -9.61305980   -3.20435327   -6.40870654 </v>
 <v>   -8.01088317   -6.40870654   -4.80652990 </v>
</varray>
<energy><i name="e_fr_energy"> -13.75101891 </i></energy>
</calculation>
<calculation>
<scstep><energy><i name="e_fr_energy"> -14.24999980 </i></energy></scstep>
<scstep><energy><i name="e_fr_energy"> -14.25000000 </i></energy></scstep>
<structure><crystal>
<varray name="basis" >
 <v>    4.08000000    0.00000000    0.00000000 </v>
 <v>    1.02000000    5.10000000    0.00000000 </v>
 <v>    0.51000000    0.25500000    6.12000000 </v>
</varray>
</crystal>
<varray name="positions" >
 <v>    0.00919118    0.03676471    0.04901961 </v>
 <v>    0.23774510    0.09477124    0.06535948 </v>
</varray>
</structure>
<varray name="forces" >
 <v>    1.00000000   -0.50000000    0.25000000 </v>
 <v>   -1.00000000    0.50000000   -0.25000000 </v>
</varray>
<varray name="stress" >
 <v>   -3.20435327  -19.22611961  -16.02176634 </v>
 <v>  -19.22611961   -6.40870654  -12.81741307 </v>
 <v>  -16.02176634  -12.81741307   -9.61305980 </v>
</varray>
<energy><i name="e_fr_energy"> -13.45517528 </i></energy>
</calculation>
</modeling>
